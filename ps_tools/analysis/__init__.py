"""What `ps-inspect` works out from a table's rows, in one pass and bounded memory. Nothing prints.

summaries    a histogram, and the few most extreme rows, of any number of batches
survey       the norms and ages of one table
difference   how two states of a model differ
ranking      the rows that are extreme by some measure, or nearest to a given one
concerns     what somebody should know of a table before promoting it
review       all that a report says of each table
naming       the text keys of listed rows
projection   a sample of rows, laid out in a plane
"""
