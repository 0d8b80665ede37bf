"""The timeline page: one HTML file that works offline. Its script is in script/."""
