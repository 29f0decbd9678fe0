"""An app that takes the place of `shop` where real servers are tested."""
