"""Reading the spreadsheets that users write."""
