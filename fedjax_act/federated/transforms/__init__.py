"""What happens to uploads between the clients and the server's optimiser. Pure."""
