"""What a site's cases hold, and what in that is a fault."""
