"""Every collective lives here."""
