"""People: their browser sessions, access tokens, single sign-on and provisioning."""
