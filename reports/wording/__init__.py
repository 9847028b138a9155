"""What a report says, as parts that every rendering sets in its own way."""
