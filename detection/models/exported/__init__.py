"""What exported files of any format share: finding out how each is fed and read."""
