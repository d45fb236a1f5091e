"""Tables, plots, drawings and HTML reports."""
