"""How the threads of a kernel share its work. Each schedule takes any operators, at any sizes."""
