"""`rollbus view`: a read-only web server over run directories, and its page."""
