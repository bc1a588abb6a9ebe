"""What dflashctl knows of the words in which programs fail."""
