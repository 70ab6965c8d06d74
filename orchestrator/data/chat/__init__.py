"""Conversations, from a dataset's turns to the text that the model would be served.

`turns` reads them as they are stored. `forms` lists the ways to hand one to a chat template, and
`template` renders it in the way that loses least. The template itself runs in `renderer`.
"""
