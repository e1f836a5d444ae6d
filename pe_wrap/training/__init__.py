"""The methods that train networks: AUEL and the refinement of members (Wang and Ji, 2023)."""
