"""Reports on compilations: one model, shown as text, as JSON and as a page."""
