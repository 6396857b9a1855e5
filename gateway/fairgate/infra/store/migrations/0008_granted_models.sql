-- needs: 7
-- The list that the organisation's admins set, while the team's own have chosen less. Else null.
ALTER TABLE teams ADD COLUMN granted_models TEXT;
