"""Matrix products and convolutions, with their epilogues."""
