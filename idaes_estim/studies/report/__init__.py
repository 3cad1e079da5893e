"""What a plant's sensors can determine."""
