"""From files to `Dialogue` records."""
