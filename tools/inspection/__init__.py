"""The parts of `dump_dataset`. Each makes a plain JSON report, and turns it into lines for people."""
