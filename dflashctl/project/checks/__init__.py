"""The checks of a deploy. A certain fault refuses the deploy, and a likely one only warns."""
