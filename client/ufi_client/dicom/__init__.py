"""Exchanging DICOM with a PACS."""
