"""Terminal tables, CSV files, figures and the HTML page."""
