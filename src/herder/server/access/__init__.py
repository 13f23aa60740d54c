"""Who may call which route, and as which tenant."""
