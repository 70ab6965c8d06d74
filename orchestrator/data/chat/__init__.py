"""Conversations, from a dataset's turns to the text that the model would be served.

`turns` reads them. `template` renders them in the first of their `forms` that loses nothing, as
`marks` in their text show. The same marks give `answers` the assistant's places in that text.
"""
