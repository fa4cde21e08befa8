"""The public functions, one for each command. `clickheat` exports them."""
