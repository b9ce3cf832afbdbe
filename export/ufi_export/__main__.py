from ufi_export.cli import app

app(prog_name="ufi-export")
