"""`grouped`: convolutions whose groups have few channels, several groups a block."""
