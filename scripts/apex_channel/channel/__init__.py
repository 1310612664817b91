"""What a channel holds, and the changes that can be made to it."""
