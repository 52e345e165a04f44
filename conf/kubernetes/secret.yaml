# sed "s/CHANGE-ME/$(openssl rand -hex 32)/" secret.yaml | kubectl create -f -
#
# As it stands it is too short, and Paceline refuses it.
apiVersion: v1
kind: Secret
metadata:
  name: paceline
stringData:
  secret: CHANGE-ME
