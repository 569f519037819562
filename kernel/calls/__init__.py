"""What users call: dense and sparse attention, and the forms of other libraries."""
