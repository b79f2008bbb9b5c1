"""The site of WebBrowser-v0's default tasks, and the API of RestAPI-v0's, on one database."""
