"""Works out where the time in a trace went.

`summary.Summary` is the entry point, and `results` has the records that it returns. It works in
four stages:

1. `_operations` picks the events that are operations, by the rules of each kind of device, and
   describes each operation as a `sites.Site`. `_programs` does so from the HLO, if the file has it.
2. `_steps` finds the training steps.
3. `_totals` adds up the operations' time, with `_call_tree` for those within others. `_clock`
   divides up the time on the clock.
4. `_findings` puts the largest costs into words.
"""
