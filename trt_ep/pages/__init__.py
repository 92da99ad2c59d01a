"""Reports as HTML pages that need no network: the templates, their one style sheet, and the code that fills them."""
