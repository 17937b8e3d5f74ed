"""The built-in ways to choose clients, other than the uniform one."""
