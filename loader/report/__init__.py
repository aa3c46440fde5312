"""What a loader tells about itself: its stages, its timings and a preview of its samples."""
