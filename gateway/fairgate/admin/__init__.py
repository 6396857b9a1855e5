"""The admin API. Every route is declared through `Desk.route`, which authenticates first."""
