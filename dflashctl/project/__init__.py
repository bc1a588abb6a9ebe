"""The project's files on the laptop: which go into a release, their checks, and the bundle."""
