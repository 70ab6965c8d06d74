# 8-bit attention, and 4 bits for the rest.
scheme: W4A16
groups:
  - targets: ['re:.*(attn|attention)\.']
    scheme: W8A16
