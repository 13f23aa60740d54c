"""From a file's bytes to upright RGB pixels or mono samples. These modules import Pillow and PyAV."""
