"""One command for whoever has a card: it checks the back ends of attention, and times them and our steps."""
