"""Who is calling: organisations, their teams, and the teams' virtual keys."""
