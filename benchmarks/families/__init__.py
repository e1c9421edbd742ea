"""Model families beyond the classifiers and MiniLM: each as a PyTorch module with realistic inputs, and its exports."""
