"""The package version, in the lowest Python layer so that every module can import it."""

VERSION = "0.3.0"
