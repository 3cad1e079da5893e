"""Running on a live plant: the OPC UA service, its history and its page, and the feed on standard input."""
