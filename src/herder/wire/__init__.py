"""What both ends of an engine connection share."""
