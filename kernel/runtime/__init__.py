"""What runs on a card: variants, their self-check, plans, launches and the speed rule."""
