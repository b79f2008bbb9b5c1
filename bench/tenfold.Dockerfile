# Ten times the bytes, and ten times the files.
FROM agentenv/python
RUN for n in $(seq 9); do mkdir /$n; cp -a /usr /var /etc /$n; done
