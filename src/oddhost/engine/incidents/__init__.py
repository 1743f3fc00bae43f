"""Opening, closing, explaining and recording incidents."""
