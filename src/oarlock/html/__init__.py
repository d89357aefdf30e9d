"""Parts from which Oarlock builds its HTML pages. None of them is for users.

A page is one file that loads nothing. `elements` makes markup and the page around it. `tables`,
`charts` and `timeline` draw plain data, and `numbers` formats figures, for the terminal too. The
style sheet and the scripts in this folder are put into every page.
"""
