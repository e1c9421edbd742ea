"""Scaled dot-product attention: softmax(scale × Q Kᵀ + mask) V."""
