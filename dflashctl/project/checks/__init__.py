"""The checks of a deploy. One that is certain refuses it, and one that can be wrong warns."""
