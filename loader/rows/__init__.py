"""`TokenRows`: documents of any length, read as rows of one length."""
