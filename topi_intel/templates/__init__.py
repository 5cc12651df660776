"""The kit that schedule templates are built from, and the look-up among those that are registered."""

from .base import Config, Template
from .lookup import candidates, config_from_json, illegal, space, template_of

__all__ = ["Config", "Template", "candidates", "config_from_json", "illegal", "space", "template_of"]
