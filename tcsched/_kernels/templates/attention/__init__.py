"""What the attention templates share: the tiles that a block visits, the masks, the softmax and the output."""
